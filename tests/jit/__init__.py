"""The decorator and its dispatcher."""
