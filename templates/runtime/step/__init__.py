"""The training step"""
