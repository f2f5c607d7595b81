"""Arrays in; figures and HTML pages out."""
