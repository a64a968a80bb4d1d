"""The way of one case: it is drawn (choices), run and judged (judging, typical), and then
counted (tally) or shrunk (investigation) and explained (diagnosis). runner.py leads it."""
