"""The page that `tuner ui` serves and that the report embeds. `page/` has its scripts, and the rest gives it data."""
