"""Language models of the Llama family: their files, their tokenizers, and the model itself."""
