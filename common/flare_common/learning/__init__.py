"""What training and scoring a task's model need on either end."""
