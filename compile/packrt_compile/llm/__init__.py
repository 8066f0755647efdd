"""Language models, with the entry points and the folder of MLC-LLM."""
