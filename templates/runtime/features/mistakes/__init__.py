"""The model's mistakes"""
