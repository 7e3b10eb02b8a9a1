"""Text, chats and choices to token ids and masks."""
