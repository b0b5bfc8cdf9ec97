"""Writing a model for llama.cpp, through its library `gguf`."""
