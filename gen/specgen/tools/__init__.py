"""What the commands besides `render` do: explain, diff, plot, init and import."""
