"""Guards and repairs"""
