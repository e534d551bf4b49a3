{{ text_of("../sdk/include/uzaleat.hpp") }}
