"""What an agent does alone: step its environment, and judge its actions."""
