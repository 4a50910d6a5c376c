"""Collectives, and the matrix product that is fused with one."""
