"""Mistral: Llama with a sliding window, which its configuration gives."""

from .llama import Llama


class Mistral(Llama, types=("mistral", "ministral")):
    pass
