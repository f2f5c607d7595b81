class Names:
    def __init__(self, f):
        pass
