"""The command `scalify finetune`."""
