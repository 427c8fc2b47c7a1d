"""Sharding with FSDP"""
