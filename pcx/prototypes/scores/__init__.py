"""What is strange: the `Score` protocol, and the scores that have names."""
