"""Who may take part: invites, enrolled devices and the server's certificate."""
