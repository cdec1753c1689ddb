"""`stretto bench ep`: dispatch and combine, beside gloo and Open MPI."""
