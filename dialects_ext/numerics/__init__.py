"""Number formats, what each scalar op computes, and how far a result may move."""
