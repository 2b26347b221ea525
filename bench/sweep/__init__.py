"""Every public function that the suites leave out, through every interface, at sizes drawn from a seed."""
