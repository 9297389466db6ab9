"""Read shapes from masks, label images and continuous-tone images, including stacks and plates."""
