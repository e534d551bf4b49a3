"""LoRA adapters by themselves, as PEFT and llama.cpp have them: written from a model, and laid over one."""
