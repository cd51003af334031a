"""What the residuals of a fit are measured against: each block's noise, and the priors."""
