"""The graph that passes work on, and what is known of its ops."""
