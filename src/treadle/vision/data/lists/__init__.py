"""The reader for CSV lists of images and labels."""
