"""Plain records of the speculative methods and of SGLang's releases. No torch, and no SGLang."""
