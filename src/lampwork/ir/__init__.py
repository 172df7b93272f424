"""The intermediate representation: sizes, nodes, a builder, and a printer, verifier and interpreter for them."""
