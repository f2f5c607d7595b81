"""Running one function on many items: on threads, or on Ray."""
