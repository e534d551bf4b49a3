"""Ops from packs: how one is declared, found, called and entered in a graph."""
