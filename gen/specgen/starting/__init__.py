"""`specgen init`: projects to start from, with data of their own or for the user's."""
