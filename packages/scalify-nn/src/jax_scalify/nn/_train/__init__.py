"""`scalify train`: one small GPT, trained in several precisions side by side."""
