-- One row per product: its revenue in the four weeks before the cutoff, on a logarithmic scale.
select product_id, ln(1 + sum(value * price)) as score
from events
join products using (product_id)
where timestamp >= $cutoff - interval 28 days
group by product_id
