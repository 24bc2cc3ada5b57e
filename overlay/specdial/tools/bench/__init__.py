"""`specdial bench`: a paired comparison of real servers, over HTTP."""
