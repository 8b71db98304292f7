"""Tools for working on jaxoff. The Makefile runs them."""
