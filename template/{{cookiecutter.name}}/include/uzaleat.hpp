{{ text_of("../sdk/include/uzaleat.hpp") if pack_of(cookiecutter).is_native else "" }}
