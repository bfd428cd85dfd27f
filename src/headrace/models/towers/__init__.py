"""The encoders of images, video and sound. Nothing here is imported until a request has media."""
