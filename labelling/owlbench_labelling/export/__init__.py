"""Export of a journal as a COCO or YOLO data set."""
