"""From a graph to TVM's loop programs. They are written in their final form, so none is tuned."""
