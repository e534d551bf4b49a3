{{ text_of("../sdk/include/uzaleat.h") if pack_of(cookiecutter).is_native else "" }}
