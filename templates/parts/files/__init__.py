"""Weight files"""
