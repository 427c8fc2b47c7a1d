"""OpenMMLab's conventions"""
