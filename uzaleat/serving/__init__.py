"""A model behind OpenAI's HTTP API. All of it but `server` needs the extra [serve]."""
