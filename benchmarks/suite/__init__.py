"""The suite on which verdicts are measured: data sets, networks, and the cases made of them."""
