"""Reads llama.cpp's GGUF files, and presents each as the transformers checkpoint that it was converted from."""
