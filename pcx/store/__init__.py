"""Files on disk. The only package that touches h5py."""
