"""What happens around the optimiser steps."""
