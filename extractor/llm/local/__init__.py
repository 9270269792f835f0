"""The keyless model: llama.cpp in this process."""
