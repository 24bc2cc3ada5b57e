"""The parts of SGLang that every supported release has in the same form."""
