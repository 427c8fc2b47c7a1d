"""What older versions of torch lack"""
