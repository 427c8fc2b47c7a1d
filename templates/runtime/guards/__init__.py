"""Guards and repairs, which `script: lean` leaves out"""
