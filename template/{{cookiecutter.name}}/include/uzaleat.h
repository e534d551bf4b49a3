{{ text_of("../sdk/include/uzaleat.h") }}
