"""Guesses a request's next tokens from its own text. It knows neither SGLang nor any method."""
